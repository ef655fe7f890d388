"""Label a scan's surface as skin, hair and garments."""
