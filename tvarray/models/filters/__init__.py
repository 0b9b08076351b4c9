"""The filter network: unrolled dual FISTA, after Kamilov, Mansour and Liu."""
