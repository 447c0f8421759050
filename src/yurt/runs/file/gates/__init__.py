"""What a file's job passes once its needs have succeeded. `Driver` lists them in order."""
