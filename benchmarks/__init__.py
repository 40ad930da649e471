"""The benchmarks of `h3 bench`, and the baselines that they compare against."""
