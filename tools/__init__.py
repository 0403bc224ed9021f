"""The code behind `./dev`. It needs only the standard library."""
