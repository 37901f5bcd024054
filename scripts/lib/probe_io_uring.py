"""Prints why io_uring cannot be tested on this machine, or nothing if it can.

It asks the kernel itself: asking kvdockd would let a fault in its driver skip that driver's tests.
"""

import ctypes
import os

IO_URING_SETUP = 425
FEATURES_WORD = 5
FEATURE_EXT_ARG = 1 << 8

parameters = (ctypes.c_uint32 * 30)()
if ctypes.CDLL(None, use_errno=True).syscall(IO_URING_SETUP, 1, parameters) < 0:
    print(f"io_uring_setup fails here: {os.strerror(ctypes.get_errno())}")
elif not parameters[FEATURES_WORD] & FEATURE_EXT_ARG:
    print("the kernel is older than 5.11")
