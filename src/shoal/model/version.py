"""The version of Shoal. The processes of one cluster must all have the same."""

SHOAL_VERSION = "0.1.0.dev0"
