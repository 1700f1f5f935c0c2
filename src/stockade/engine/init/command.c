/* Runs one command and relays its streams. Both outputs are delivered whole before the status is. */
#include "init.h"
#include <arpa/inet.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <time.h>

enum { SOURCE = IN + 1, CONTROL, CHILD, WATCHED };
enum { PIPE_BYTES = 1 << 20, STRAGGLER_MS = 1000 };

static const char *volatile failed_step;
static volatile int failed_code;

static void open_pipes(const struct account *account, int ours[3], int theirs[3]) {
  for (int stream = OUT; stream <= IN; stream++) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) fail("start", errno);
    ours[stream] = ends[stream == IN];
    theirs[stream] = ends[stream != IN];
    /* So that the command can reopen /dev/stdout. */
    if (account->uid && fchown(theirs[stream], account->uid, account->gid)) continue;
  }
}

static void resize(int terminal, int rows, int columns) {
  ioctl(terminal, TIOCSWINSZ, &(struct winsize){.ws_row = rows, .ws_col = columns});
}

static void open_terminal(const struct account *account, const struct request *request, int ours[3], int theirs[3]) {
  int master = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_CLOEXEC), zero = 0, number;
  char name[32];
  if (master < 0 || ioctl(master, TIOCSPTLCK, &zero) || ioctl(master, TIOCGPTN, &number)) fail("start", errno);
  sprintf(name, "/dev/pts/%d", number);
  int slave = open(name, O_RDWR | O_NOCTTY | O_CLOEXEC);
  if (slave < 0) fail("start", errno);
  if (fchown(slave, account->uid, -1)) errno = 0;
  resize(master, request->terminal_rows, request->terminal_columns);
  ours[OUT] = master, ours[ERR] = -1, ours[IN] = fcntl(master, F_DUPFD_CLOEXEC, 0);
  theirs[OUT] = theirs[ERR] = theirs[IN] = slave;
}

/* Returns only on failure, with the step that failed. */
const char *become_command(struct request *request, const struct account *account, const int theirs[3]) {
  sigset_t none;
  sigemptyset(&none);
  setsid();
  if (dup2(theirs[IN], 0) < 0 || dup2(theirs[OUT], 1) < 0 || dup2(theirs[ERR], 2) < 0) return "start";
  if (request->terminal_rows >= 0) ioctl(0, TIOCSCTTY, 0);
  for (int capability = 0; capability < 64; capability++)
    if (lent_capabilities >> capability & 1 && prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)) return "start";
  /* As runc does: root may lack the capability to enter a directory that the user owns, so the user tries too. */
  int outside = chdir(request->directory);
  if (assume(account, 1)) return "switch";
  if (outside && chdir(request->directory)) return "directory";
  sigprocmask(SIG_SETMASK, &none, NULL);
  execvp(request->arguments[0], request->arguments);
  return "program";
}

void set_environment(struct request *request, const struct account *account) {
  environ = request->environment;
  if (!getenv("HOME")) {
    char **spare = environ;
    while (*spare) spare++;
    if (asprintf(spare, "HOME=%s", account->home) < 0) fail("start", ENOMEM);
  }
}

static pid_t start(struct request *request, const struct account *account, const int theirs[3]) {
  set_environment(request, account);
  /* The child shares our memory, which is how a failure gets back. */
  pid_t child = vfork();
  if (child == 0) {
    failed_step = become_command(request, account, theirs);
    failed_code = errno;
    _exit(127);
  }
  if (child < 0) fail("start", errno);
  if (failed_step) fail(failed_step, failed_code);
  return child;
}

static void stop_watching(struct pollfd *watch) {
  if (watch->fd >= 0) close(watch->fd);
  watch->fd = -1;
}

static ssize_t relay_output(struct pollfd *watch, int kind) {
  if (watch->fd < 0) return 0;
  ssize_t length = read(watch->fd, frame_buffer + HEADER, CHUNK);
  if (length > 0 && kind) send_buffer(CHANNEL, kind, length);
  else if (length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR)) stop_watching(watch);
  return length;
}

static void relay_input(struct pollfd watched[WATCHED]) {
  static char pending[CHUNK];
  static ssize_t first, last;
  int ended = 0;
  if (watched[SOURCE].revents) {
    first = 0, last = read(INPUT, pending, CHUNK);
    ended = last == 0 || (last < 0 && errno != EAGAIN && errno != EINTR);
    if (last < 0) last = 0;
  }
  if (first < last) {
    ssize_t done = write(watched[IN].fd, pending + first, last - first);
    if (done > 0) first += done;
    else ended = errno != EAGAIN && errno != EINTR;
  }
  if (ended || watched[IN].revents & (POLLERR | POLLHUP)) stop_watching(&watched[IN]), watched[SOURCE].fd = -1;
  else watched[SOURCE].fd = first < last ? -1 : INPUT, watched[IN].events = first < last ? POLLOUT : 0;
}

/* The engine sends a window size as a note of four bytes. Anything else, a hang-up too, asks for the kill. */
static int kill_wanted(int terminal) {
  struct __attribute__((packed)) {
    char header[HEADER];
    uint16_t rows, columns;
  } note;
  ssize_t length = read(CHANNEL, &note, sizeof note);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  if (length != sizeof note || note.header[0] != NOTE) return 1;
  resize(terminal, ntohs(note.rows), ntohs(note.columns));
  return 0;
}

static int reap(int signals, pid_t child) {
  struct signalfd_siginfo ignored;
  int status, code = -1;
  if (read(signals, &ignored, sizeof ignored) < 0) errno = 0;
  for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
    if (ended == child) code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  return code;
}

static long now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* In `exec > >(tee log)`, the output comes from a child that ends a moment after the command. Most commands have closed
 * their pipes by now, and cost nothing here. */
static void await_stragglers(struct pollfd watched[WATCHED]) {
  long deadline = now_ms() + STRAGGLER_MS, left;
  while ((watched[OUT].fd >= 0 || watched[ERR].fd >= 0) && (left = deadline - now_ms()) > 0) {
    if (poll(watched, WATCHED, left) <= 0 || watched[CONTROL].revents) return;
    if (watched[OUT].revents) relay_output(&watched[OUT], DATA);
    if (watched[ERR].revents) relay_output(&watched[ERR], STDERR);
  }
}

/* The engine now looks for survivors among our descendants. If we left, they would pass to init. */
static void await_hang_up(void) {
  for (ssize_t length = 1; length > 0 || (length < 0 && (errno == EAGAIN || errno == EINTR));) {
    poll(&(struct pollfd){CHANNEL, POLLIN, 0}, 1, -1);
    length = read(CHANNEL, frame_buffer, CHUNK);
  }
}

void run_command(struct request *request, const struct account *account) {
  int ours[3], theirs[3], code = -1, killed = 0;
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  int signals = signalfd(-1, &child_ended, SFD_NONBLOCK | SFD_CLOEXEC);
  if (signals < 0) fail("start", errno);
  prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
  if (request->terminal_rows >= 0) open_terminal(account, request, ours, theirs);
  else open_pipes(account, ours, theirs);
  pid_t child = start(request, account, theirs);
  send_number(CHANNEL, NOTE, "worker", getpid());

  struct pollfd watched[WATCHED] = {
      [SOURCE] = {INPUT, POLLIN, 0}, [CONTROL] = {CHANNEL, POLLIN, 0}, [CHILD] = {signals, POLLIN, 0}};
  for (int stream = OUT; stream <= IN; stream++) {
    close(theirs[stream]);
    fcntl(ours[stream], F_SETFL, O_NONBLOCK);
    watched[stream] = (struct pollfd){ours[stream], stream == IN ? 0 : POLLIN, 0};
  }
  while (code < 0) {
    if (poll(watched, WATCHED, -1) < 0) continue;
    if (watched[CONTROL].revents && kill_wanted(watched[OUT].fd)) {
      kill(-child, SIGSTOP);
      kill_descendants();
      killed = 1;
      break;
    }
    if (watched[OUT].revents) relay_output(&watched[OUT], DATA);
    if (watched[ERR].revents) relay_output(&watched[ERR], STDERR);
    if (watched[SOURCE].revents || watched[IN].revents) relay_input(watched);
    if (watched[CHILD].revents) code = reap(signals, child);
  }
  stop_watching(&watched[IN]);
  watched[SOURCE].fd = watched[CHILD].fd = -1;
  await_stragglers(watched);
  /* All that the command wrote is in the pipes by now. A daemon may write for ever, so take one pipeful at most. */
  for (int stream = OUT; stream <= ERR; stream++)
    for (ssize_t total = 0, length = 1; length > 0 && total < PIPE_BYTES; total += length)
      length = relay_output(&watched[stream], stream == OUT ? DATA : STDERR);
  send_number(CHANNEL, RESULT, killed ? "killed" : "code", killed ? 1 : code);
  if (killed) await_hang_up();

  /* Daemons that still hold the pipes would die of SIGPIPE if we left, so stay and discard what they write. */
  close(CHANNEL), close(INPUT);
  watched[CONTROL].fd = -1, watched[CHILD].fd = signals;
  while (request->terminal_rows < 0 && (watched[OUT].fd >= 0 || watched[ERR].fd >= 0)) {
    poll(watched, WATCHED, -1);
    relay_output(&watched[OUT], 0), relay_output(&watched[ERR], 0);
    reap(signals, 0);
  }
}
