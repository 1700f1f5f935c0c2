/* The first program of every service. It forks a worker for each command and each file transfer, so that none of them
 * depends on a program in the image. Where the service has a main process, that takes PID 1 over, and init carries on as
 * its child. It runs inside the container, so the engine believes nothing that it says. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define NAME "stockade-init"

/* The kinds of engine/framing.py. */
enum { OPEN = 1, DATA, STDERR, END, NOTE, RESULT, ERROR, CANCEL };
enum { HEADER = 9, CHUNK = 1 << 17, MAX_GROUPS = 256 };

/* A worker's descriptors: frames travel on one, and raw input on the other, so that input never delays a kill. */
enum { CHANNEL = 0, INPUT = 1 };

/* A command's streams. */
enum { OUT, ERR, IN };

struct account {
  uid_t uid;
  gid_t gid, groups[MAX_GROUPS];
  size_t group_count;
  char *home;
};

struct request {
  char *operation, *user, *directory;
  long terminal_rows, terminal_columns, read_limit, file_mode; /* each is -1 where it does not apply */
  char **arguments, **environment;
};

extern uint64_t lent_capabilities;

/* frames.c */
extern char frame_buffer[HEADER + CHUNK];
int write_all(int descriptor, const char *bytes, size_t length);
void send_buffer(int channel, int kind, size_t length);
void send_number(int channel, int kind, const char *key, long value);
_Noreturn void fail(const char *step, int code);
_Noreturn void quit(void);
void await_or_quit(int descriptor, short events);
void read_request(struct request *request);

/* account.c */
void find_account(char *user, struct account *account);
int assume(const struct account *account, int for_good);

/* tree.c */
void kill_descendants(void);

/* main_process.c */
void become_main(const int descriptors[3]);
int run_under_reaper(char **arguments);

/* command.c, files.c, connect.c */
void set_environment(struct request *request, const struct account *account);
const char *become_command(struct request *request, const struct account *account, const int streams[3]);
void run_command(struct request *request, const struct account *account);
void read_file(const struct request *request);
void write_file(const struct request *request);
void relay_connection(const struct request *request);
