/* Kills all that descends from this process. It is a subreaper, so a new session or a double fork hides nothing. */
#include "init.h"
#include <dirent.h>
#include <sys/wait.h>

struct process {
  pid_t pid, parent;
  char state, ours;
};

static struct process *table;
static size_t count, capacity;

static void list_processes(void) {
  DIR *proc = opendir("/proc");
  count = 0;
  for (struct dirent *entry; proc && (entry = readdir(proc));) {
    char text[512];
    struct process found = {.pid = atoi(entry->d_name)};
    if (!found.pid) continue;
    sprintf(text, "/proc/%d/stat", found.pid);
    int file = open(text, O_RDONLY);
    if (file < 0) continue;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    /* The name may hold anything, so the fields begin after the last bracket. */
    char *fields = strrchr(text, ')');
    if (!fields || strlen(fields) < 5) continue;
    found.state = fields[2];
    found.parent = atoi(fields + 4);
    if (count == capacity && !(table = realloc(table, (capacity = capacity * 2 + 64) * sizeof *table))) _exit(1);
    table[count++] = found;
  }
  if (proc) closedir(proc);
}

static int by_pid(const void *left, const void *right) {
  return ((const struct process *)left)->pid - ((const struct process *)right)->pid;
}

/* Returns how many descendants there are, and counts in `running` those that could still fork. */
static size_t signal_descendants(int number, size_t *running) {
  pid_t self = getpid();
  size_t found = 0, before;
  list_processes();
  qsort(table, count, sizeof *table, by_pid);
  *running = 0;
  do {
    before = found;
    for (struct process *each = table; each < table + count; each++) {
      if (each->ours || each->pid == self) continue;
      struct process *parent = bsearch(&(struct process){.pid = each->parent}, table, count, sizeof *table, by_pid);
      if (each->parent != self && !(parent && parent->ours)) continue;
      each->ours = 1;
      found++;
      *running += !strchr("TtZ", each->state);
      kill(each->pid, number);
    }
  } while (found > before);
  return found;
}

void kill_descendants(void) {
  size_t running = 1;
  /* A killed process frees a slot for a fork bomb to fill, and a stopped one does not. */
  for (int round = 0; round < 8 && running; round++) signal_descendants(SIGSTOP, &running);
  while (signal_descendants(SIGKILL, &running)) {
    usleep(2000);
    while (waitpid(-1, NULL, WNOHANG | __WALL) > 0) continue;
  }
}
