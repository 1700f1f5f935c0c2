/* Makes the service's main process PID 1, as it is under Docker. */
#include "init.h"
#include <sys/prctl.h>
#include <sys/wait.h>

/* `descriptors` are a channel, the process's input and its output. Only the child returns, to carry on as init. The
 * channel closes with the exec, which tells the engine that the program runs. */
void become_main(const int descriptors[3]) {
  struct request request;
  struct account account;
  pid_t init = fork();
  if (init == 0) return;
  int code = errno;
  dup2(descriptors[0], CHANNEL);
  if (init < 0) fail("start", code);
  read_request(&request);
  find_account(request.user, &account);
  set_environment(&request, &account);
  send_number(CHANNEL, NOTE, "worker", init);
  const char *step = become_command(&request, &account, (int[]){[OUT] = descriptors[2], descriptors[2], descriptors[1]});
  code = errno;
  dup2(descriptors[0], CHANNEL);
  fail(step, code);
}

/* What Docker's `init: true` puts at PID 1. It passes signals on to the program, reaps orphans, and ends as that does. */
int run_under_reaper(char **arguments) {
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
  prctl(PR_SET_NAME, "stockade-reaper", 0, 0, 0);
  pid_t child = fork();
  if (child == 0) {
    setpgid(0, 0);
    sigprocmask(SIG_SETMASK, &before, NULL);
    execvp(arguments[0], arguments);
  }
  if (child <= 0) {
    int code = errno;
    fprintf(stderr, "%s: %s\n", arguments[0], strerror(code));
    _exit(code == ENOENT ? 127 : 126);
  }
  for (;;) {
    int status, number = sigwaitinfo(&all, NULL);
    if (number > 0 && number != SIGCHLD) kill(child, number);
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
      if (ended == child) return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
}
