"""Real outside programs for tests to run against, one module each. `.ci/components.sh` installs them."""
