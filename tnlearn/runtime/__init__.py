"""What generated source needs in order to run: loading, the choice of route and tiles, offline compiles."""
