"""Every patch of torch or of another library, and what differs between their releases.

Each module says why its patch is needed. All the supported releases need each, unless it says otherwise.
"""
