"""The methods. Each takes a crop and returns a contour with a confidence."""
