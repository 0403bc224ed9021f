"""Released programs that put isograd's wrapper into the frameworks' own classes by hand."""
