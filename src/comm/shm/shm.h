#pragma once

#include <memory>

#include "comm/mailbox.h"
#include "comm/shm/board.h"
#include "comm/transport.h"

namespace isograd {

/// Reduces in rank order, so its results depend on neither the size of a call nor its chunks.
std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<Board> board);

std::unique_ptr<Mailbox> make_shm_mailbox(std::shared_ptr<Board> board);

}  // namespace isograd
