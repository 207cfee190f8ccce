"""The HTML report of an evaluation. Drawing it needs the extra `report`."""
