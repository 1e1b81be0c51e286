"""The fault matrix of `evenkeel drill`: its cases, how they run, and the score card."""
