"""The native backend: records ops as a program that the C++ core replays."""
