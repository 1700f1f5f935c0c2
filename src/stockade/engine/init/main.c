/* Takes requests from the engine on descriptor 0: one byte, with the worker's descriptors attached. */
#include "init.h"
#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum { WORK = 'W', MAIN = 'M', KILL_COMMANDS = 'K' };

/* Capabilities that init holds only to do its job, and that no command inherits. */
uint64_t lent_capabilities;

static void transfer(const struct request *request, const struct account *account) {
  /* Root tries the directory and then the user does, as for a command. */
  int outside = request->arguments[0][0] != '/' && chdir(request->directory);
  if (assume(account, 0)) fail("switch", errno);
  if (outside && chdir(request->directory)) fail("file", errno);
  if (!strcmp(request->operation, "read")) read_file(request);
  else write_file(request);
}

static _Noreturn void work(const int descriptors[2], int signals) {
  struct request request;
  struct account account;
  dup2(descriptors[0], CHANNEL), dup2(descriptors[1], INPUT);
  close(descriptors[0]), close(descriptors[1]), close(signals);
  read_request(&request);
  find_account(request.user, &account);
  if (!strcmp(request.operation, "exec")) run_command(&request, &account);
  else if (!strcmp(request.operation, "connect")) relay_connection(&request);
  else transfer(&request, &account);
  _exit(0);
}

static char receive(int descriptors[3]) {
  char kind;
  union {
    struct cmsghdr header;
    char room[CMSG_SPACE(3 * sizeof(int))];
  } control = {0};
  struct msghdr message = {
      .msg_iov = &(struct iovec){&kind, 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  ssize_t length = recvmsg(0, &message, MSG_CMSG_CLOEXEC);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  size_t size = (length == 1 && kind == MAIN ? 3 : 2) * sizeof(int);
  if (length != 1 || control.header.cmsg_len != CMSG_LEN(size)) _exit(0);
  memcpy(descriptors, CMSG_DATA(&control.header), size);
  return kind;
}

/* The engine has threads, so it cannot make a user namespace itself. This holds one until the engine hangs up, and
 * starts in a fraction of the time of a program that loads libraries. */
static int hold_namespaces(void) {
  char nothing;
  return unshare(CLONE_NEWUSER | CLONE_NEWNET) || write_all(1, "R", 1) || read(0, &nothing, 1);
}

/* A child inherits neither: gVisor binds the descriptor to the process that made it. */
static int adopt_orphans(void) {
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
  return signalfd(-1, &child_ended, SFD_NONBLOCK | SFD_CLOEXEC);
}

int main(int count, char **arguments) {
  sigset_t all;
  if (count > 1 && !strcmp(arguments[1], "namespaces")) return hold_namespaces();
  if (count > 2 && !strcmp(arguments[1], "reap")) return run_under_reaper(arguments + 2);
  lent_capabilities = count > 1 ? strtoull(arguments[1], NULL, 10) : 0;
  /* Python leaves some signals ignored, and commands would inherit that. Blocking them all instead lets init and its
   * workers sit out a careless `pkill`. */
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, NULL);
  for (int number = 1; number < 32; number++) signal(number, SIG_DFL);
  int signals = adopt_orphans();
  unlink("/tmp/.stockade-placeholder"); /* see disks.py */
  prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
  prctl(PR_SET_NAME, NAME, 0, 0, 0);
  umask(022);
  if (signals < 0 || write_all(0, "R", 1)) return 1;

  for (;;) {
    struct pollfd watched[2] = {{0, POLLIN, 0}, {signals, POLLIN, 0}};
    struct signalfd_siginfo ignored;
    int descriptors[3];
    poll(watched, 2, -1);
    if (watched[1].revents && read(signals, &ignored, sizeof ignored) > 0)
      while (waitpid(-1, NULL, WNOHANG) > 0) continue;
    char kind = watched[0].revents ? receive(descriptors) : 0;
    if (!kind) continue;
    if (kind == KILL_COMMANDS) {
      kill_descendants();
      send_number(descriptors[0], RESULT, "code", 0);
    } else if (kind == MAIN) {
      become_main(descriptors);
      close(descriptors[2]), close(signals);
      signals = adopt_orphans();
    } else {
      pid_t worker = fork();
      if (worker == 0) work(descriptors, signals);
      if (worker < 0) send_number(descriptors[0], ERROR, "start", errno);
    }
    close(descriptors[0]), close(descriptors[1]);
  }
}
