"""Linear forward operators on packed images."""
