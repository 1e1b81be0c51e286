"""How well the guard judges: seeded healthy and faulty jobs, run guarded and with the detectors off."""
