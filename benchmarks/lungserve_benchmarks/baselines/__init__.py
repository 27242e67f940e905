"""The implementations that lungserve is compared with, other than the peer servers."""
