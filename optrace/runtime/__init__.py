"""Work on live objects that recording and replay share: finding adapters, reading arguments and rebuilding them."""
