"""All that parses an image's content. It runs in the jail of `images.reader_jail`, on the standard library alone."""
