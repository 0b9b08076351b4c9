"""Models that predict the TV weight, after Bredies and Chenchene."""
