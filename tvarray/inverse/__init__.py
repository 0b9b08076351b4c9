"""Linear inverse problems with a TV or learned prior."""
