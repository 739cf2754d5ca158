"""All that knows a framework. The core finds these modules through entry points."""
