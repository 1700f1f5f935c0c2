/* Joins the worker's input and output to one of this service's own ports. Nothing in the cell can ask for that. */
#include "init.h"
#include <arpa/inet.h>
#include <sys/socket.h>

/* Returns the socket, or minus the reason. */
static int dial(const char *address, int port) {
  struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = htons(port)};
  struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
  int is_four = inet_pton(AF_INET, address, &four.sin_addr), problem = 0;
  if (!is_four && !inet_pton(AF_INET6, address, &six.sin6_addr)) return -EINVAL;
  int peer = socket(is_four ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_NONBLOCK, 0);
  if (peer < 0) return -errno;
  if (connect(peer, is_four ? (void *)&four : (void *)&six, is_four ? sizeof four : sizeof six)) problem = errno;
  if (problem == EINPROGRESS) {
    await_or_quit(peer, POLLOUT);
    getsockopt(peer, SOL_SOCKET, SO_ERROR, &problem, &(socklen_t){sizeof problem});
  }
  if (!problem) return peer;
  close(peer);
  return -problem;
}

static int must_wait(ssize_t length) { return length < 0 && (errno == EAGAIN || errno == EINTR); }

/* The arguments are the port, and then the addresses to try. */
void relay_connection(const struct request *request) {
  static char pending[CHUNK];
  int port = atoi(request->arguments[0]), peer = dial(request->arguments[1], port), problem = -peer, source = INPUT;
  for (char **address = request->arguments + 2; peer < 0 && *address; address++) peer = dial(*address, port);
  if (peer < 0) fail("connect", problem);
  for (ssize_t first = 0, last = 0;;) {
    struct pollfd watched[3] = {{CHANNEL, POLLIN, 0}, {peer, POLLIN, 0}, {source, POLLIN, 0}};
    if (first < last) watched[1].events |= POLLOUT, watched[2].fd = -1;
    if (poll(watched, 3, -1) < 0) continue;
    if (watched[0].revents) quit();
    if (watched[2].revents) {
      first = 0, last = read(INPUT, pending, CHUNK);
      if (last <= 0 && !must_wait(last)) shutdown(peer, SHUT_WR), source = -1;
    }
    if (first < last) {
      ssize_t done = write(peer, pending + first, last - first);
      if (done > 0) first += done;
      else if (!must_wait(done)) first = last, source = -1; /* what it has answered is still there to read */
    }
    ssize_t length = read(peer, frame_buffer + HEADER, CHUNK);
    if (length > 0) send_buffer(CHANNEL, DATA, length);
    else if (!must_wait(length)) break;
  }
  send_number(CHANNEL, RESULT, "closed", 1);
}
