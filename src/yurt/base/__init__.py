"""What any program needs: errors, units, files, /proc and the clock."""
