"""Settings, logging, facts about the host, and compatibility with torch's versions."""
