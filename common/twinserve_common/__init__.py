"""What the gateway and the workers share. Nothing here needs torch."""
