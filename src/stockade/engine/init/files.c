/* File transfer. Paths resolve here, in the container, with the rights of the user that was asked for. */
#include "init.h"
#include <sys/stat.h>

/* O_NONBLOCK, so that a named pipe left in a file's place gives an answer and not a hang. */
static const int FLAGS = O_NONBLOCK | O_NOCTTY;

static void refuse_streams(const struct stat *status) {
  if (S_ISFIFO(status->st_mode) || S_ISSOCK(status->st_mode)) fail("stream", EINVAL);
}

void read_file(const struct request *request) {
  long limit = request->read_limit, total = 0;
  struct stat status;
  /* Merely opening a named pipe would wake whoever waits to write to it. */
  if (!stat(request->arguments[0], &status)) refuse_streams(&status);
  int file = open(request->arguments[0], O_RDONLY | FLAGS);
  if (file < 0 || fstat(file, &status)) fail("file", errno);
  refuse_streams(&status);
  if (S_ISDIR(status.st_mode)) fail("file", EISDIR);
  if (S_ISREG(status.st_mode) && status.st_size > limit) fail("limit", EFBIG);
  for (ssize_t length; (length = read(file, frame_buffer + HEADER, CHUNK));) {
    if (length < 0) fail(errno == EAGAIN ? "stream" : "file", errno);
    await_or_quit(-1, 0);
    if ((total += length) > limit) fail("limit", EFBIG);
    send_buffer(CHANNEL, DATA, length);
  }
  send_number(CHANNEL, RESULT, "bytes", total);
}

static int make_parents(char *path) {
  for (char *slash = path + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
    *slash = 0;
    struct stat status;
    if (stat(path, &status) && mkdir(path, 0777) && errno != EEXIST) return -1;
  }
  return 0;
}

void write_file(const struct request *request) {
  char *path = request->arguments[0];
  long total = 0;
  int flags = O_WRONLY | O_CREAT | O_TRUNC | FLAGS, file = open(path, flags, 0666);
  if (file < 0 && errno == ENOENT && *path && !make_parents(path)) file = open(path, flags, 0666);
  if (file < 0) fail("file", errno);
  for (;;) {
    await_or_quit(INPUT, POLLIN);
    ssize_t length = read(INPUT, frame_buffer, CHUNK);
    if (length < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (length == 0) break;
    if (length < 0) fail("file", errno);
    for (ssize_t first = 0; first < length;) {
      ssize_t done = write(file, frame_buffer + first, length - first);
      if (done > 0) first += done;
      else if (done < 0 && errno != EAGAIN && errno != EINTR) fail("file", errno);
      else await_or_quit(file, POLLOUT);
    }
    total += length;
  }
  if ((request->file_mode >= 0 && fchmod(file, request->file_mode)) || close(file)) fail("file", errno);
  send_number(CHANNEL, RESULT, "bytes", total);
}
