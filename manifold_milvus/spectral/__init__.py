"""Fast Spectral Ranking (Iscen, Avrithis, Tolias, Furon and Chum 2018). Nothing here does I/O."""
