"""Find the line where a NaN, an Inf or a SIGFPE was born."""
