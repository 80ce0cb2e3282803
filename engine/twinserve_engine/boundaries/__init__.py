"""The work between two stages: finish a sum, move rows, add the residual, normalise."""
