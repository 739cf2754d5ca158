"""The observers, which are told when each recorded call begins and ends, and write it down as a case or log lines."""
