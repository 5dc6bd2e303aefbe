// The job's side of MEMWATCH_LISTEN: stays connected to the server, and starts one if there is
// none.
//
// It is here and not in Python so that a job that patches its sockets and threads, closes its
// descriptors or waits for its children never meets any of this.
#pragma once

#include <string>
#include <vector>

namespace memwatch::listener {

// `name` is the server's abstract Unix socket. `command`, run with one more argument of "stay" or
// "detach", starts a server, and closes its stdout once that listens or it has printed why not.
//
// A process with no record is silent, and keeps no thread unless it adopts orphans. One with a
// record restarts a server that is killed, and warns once if it cannot.
void join(const std::string& name, const std::vector<std::string>& command,
          const std::vector<std::string>& environment, bool has_record);

}  // namespace memwatch::listener
