"""The revisions. This file makes the directory a package, so that import-linter checks it."""
