"""One reader a file format. Each gives the file's parts by name, and reads a part's records as they are asked for."""
