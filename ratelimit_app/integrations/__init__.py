"""One module for each third-party package. None imports its package unless the site has it."""
