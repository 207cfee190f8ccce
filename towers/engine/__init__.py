"""The graph builder and its sessions. It knows no image, mask, window or stage by name."""
