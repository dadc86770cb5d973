"""What runs enginesmith as a fleet."""
