"""From files to arrays and rows: storage, archives, images, masks and text."""
