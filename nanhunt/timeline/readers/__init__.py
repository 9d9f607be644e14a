"""One reader a kind of log. Each gives a Table of named columns, and judges nothing."""
