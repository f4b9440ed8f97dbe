// Declares the entry point of the optional MPI part.
#pragma once

#include "plait/comm/transport/host_transport.h"

// Takes the address of an MPI_Comm, or null to start MPI and take its world. The caller owns the
// result. If that is null, `why` gets the reason.
extern "C" plait::HostTransport* PlaitOpenMpi1(const void* communicator, size_t bytes,
                                               const char** why);
