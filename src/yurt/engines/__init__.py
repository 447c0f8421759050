"""Where workers run. Nothing outside this package asks which engine it has."""
