/* A worker's side of the framed channel. */
#include "init.h"
#include <arpa/inet.h>

char frame_buffer[HEADER + CHUNK];

int write_all(int descriptor, const char *bytes, size_t length) {
  while (length) {
    ssize_t done = write(descriptor, bytes, length);
    if (done < 0 && errno == EAGAIN) poll(&(struct pollfd){descriptor, POLLOUT, 0}, 1, -1);
    else if (done < 0 && errno != EINTR) return -1;
    else if (done > 0) bytes += done, length -= done;
  }
  return 0;
}

/* The payload already lies in frame_buffer, after room for the header. */
void send_buffer(int channel, int kind, size_t length) {
  uint32_t size = htonl(length);
  memset(frame_buffer, 0, HEADER);
  frame_buffer[0] = kind;
  memcpy(frame_buffer + 5, &size, 4);
  write_all(channel, frame_buffer, HEADER + length);
}

void send_number(int channel, int kind, const char *key, long value) {
  send_buffer(channel, kind, sprintf(frame_buffer + HEADER, "{\"%s\":%ld}", key, value));
}

void fail(const char *step, int code) {
  send_number(CHANNEL, ERROR, step, code);
  _exit(1);
}

void quit(void) {
  send_number(CHANNEL, RESULT, "killed", 1);
  _exit(0);
}

/* For a worker with no command to kill. After its request, whatever the engine sends cancels it. */
void await_or_quit(int descriptor, short events) {
  struct pollfd watched[2] = {{CHANNEL, POLLIN, 0}, {descriptor, events, 0}};
  while (poll(watched, 2, events ? -1 : 0) < 0) continue;
  if (watched[0].revents) quit();
}

static void read_all(char *bytes, size_t length) {
  while (length) {
    poll(&(struct pollfd){CHANNEL, POLLIN, 0}, 1, -1);
    ssize_t done = read(CHANNEL, bytes, length);
    if (done > 0) bytes += done, length -= done;
    else if (done == 0 || (errno != EAGAIN && errno != EINTR)) _exit(1);
  }
}

static char *next_string(char **cursor) {
  char *string = *cursor;
  *cursor += strlen(string) + 1;
  return string;
}

/* A count, then that many strings. One slot is spare, for HOME. */
static char **next_list(char **cursor) {
  size_t count = strtoul(next_string(cursor), NULL, 10);
  char **list = calloc(count + 2, sizeof *list);
  if (!list) fail("start", ENOMEM);
  for (size_t index = 0; index < count; index++) list[index] = next_string(cursor);
  return list;
}

void read_request(struct request *request) {
  char header[HEADER];
  uint32_t size;
  read_all(header, HEADER);
  memcpy(&size, header + 5, 4);
  char *cursor = malloc(size = ntohl(size));
  if (!cursor) fail("start", ENOMEM);
  read_all(cursor, size);
  request->operation = next_string(&cursor);
  request->user = next_string(&cursor);
  request->directory = next_string(&cursor);
  request->terminal_rows = atol(next_string(&cursor));
  request->terminal_columns = atol(next_string(&cursor));
  request->read_limit = atol(next_string(&cursor));
  request->file_mode = atol(next_string(&cursor));
  request->arguments = next_list(&cursor);
  request->environment = next_list(&cursor);
}
