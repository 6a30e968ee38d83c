/* The usual cases of stores/files.py, for many files of one folder at a time. No failure is
 * reported here: Python tries whatever is left, and knows what each error means. */
#include "native.h"

enum { LONGEST_VERSION = 48, MOST_OPEN = 128 };

typedef struct {
    const char *source, *target, *version; /* with no source, it is left to Python */
    int descriptor, is_of_version, is_linked;
} duplicate;

#ifdef __linux__
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#if __has_include(<linux/openat2.h>)
#include <linux/openat2.h>
#endif

/* Writes backwards from `end`, in a fraction of printf's time, and gives the start. */
static char *spell_before(char *end, unsigned long long number) {
    do
        *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

/* `version_of`, within `buffer`. NULL for a time before 1970 or past 2554. */
static const char *version_of(const struct stat *info, char buffer[LONGEST_VERSION]) {
    unsigned long long nanoseconds;
    if (__builtin_mul_overflow(info->st_mtim.tv_sec, 1000000000LL, &nanoseconds) ||
        __builtin_add_overflow(nanoseconds, info->st_mtim.tv_nsec, &nanoseconds))
        return NULL;
    char *at = buffer + LONGEST_VERSION;
    *--at = 0;
    at = spell_before(at, nanoseconds);
    *--at = ':';
    return spell_before(at, (unsigned long long)info->st_size);
}

static PyObject *facts_of(int folder, const char *file) {
    const char *version = NULL;
    char buffer[LONGEST_VERSION];
    struct stat info;
    Py_BEGIN_ALLOW_THREADS
    if (file && !fstatat(folder, file, &info, AT_SYMLINK_NOFOLLOW) && S_ISREG(info.st_mode))
        version = version_of(&info, buffer);
    Py_END_ALLOW_THREADS
    if (!version)
        Py_RETURN_NONE;
    double modified = (double)info.st_mtim.tv_sec + 1e-9 * (double)info.st_mtim.tv_nsec;
    return Py_BuildValue("LdsK", (long long)info.st_size, modified, version,
                         (unsigned long long)info.st_ino);
}

/* Fails unless the kernel has the name cached. Any other open would wait for each link. */
static int open_cached(int folder, const char *file) {
#if defined(SYS_openat2) && defined(RESOLVE_CACHED)
    struct open_how how = {.flags = O_RDONLY | O_CLOEXEC, .resolve = RESOLVE_CACHED};
    return (int)syscall(SYS_openat2, folder, file, &how, sizeof how);
#else
    return -1;
#endif
}

/* Keeps `descriptor` in `wanted`, and notes whether its file is the one that was judged. */
static void take(duplicate *wanted, int descriptor) {
    char buffer[LONGEST_VERSION];
    struct stat info;
    wanted->descriptor = descriptor;
    if (descriptor < 0 || fstat(descriptor, &info) || !info.st_size)
        return;
    const char *version = version_of(&info, buffer);
    wanted->is_of_version = version && !strcmp(version, wanted->version);
}

static int link_open_file(int folder, int descriptors, const duplicate *wanted) {
    /* The short way needs Linux 6.10 or a privilege. Without them it gives ENOENT. */
    if (!linkat(wanted->descriptor, "", folder, wanted->target, AT_EMPTY_PATH))
        return 1;
    char digits[16] = {0};
    const char *number = spell_before(digits + sizeof digits - 1, (unsigned)wanted->descriptor);
    return !linkat(descriptors, number, folder, wanted->target, AT_SYMLINK_FOLLOW);
}

/* The kernel makes one link at a time in a folder, and the processes that wait spin. Taking turns
 * lets them sleep. It guards nothing, so it may fail. */
static void link_all(int folder, int descriptors, int turn, duplicate *all, duplicate *end) {
    for (duplicate *each = all; each < end; each++)
        if (each->source)
            take(each, open_cached(folder, each->source));
    flock(turn, LOCK_EX);
    for (duplicate *each = all; each < end; each++) {
        if (each->source && each->descriptor < 0)
            take(each, openat(folder, each->source, O_RDONLY | O_CLOEXEC));
        each->is_linked = each->is_of_version && link_open_file(folder, descriptors, each);
    }
    flock(turn, LOCK_UN);
    for (duplicate *each = all; each < end; each++)
        if (each->descriptor >= 0)
            close(each->descriptor);
}
#else
static PyObject *facts_of(int folder, const char *file) { Py_RETURN_NONE; }
static void link_all(int folder, int descriptors, int turn, duplicate *all, duplicate *end) {}
#endif

/* NULL for all but ASCII text with no NUL, which is its own file name in any encoding. */
static const char *plain_text(PyObject *text) {
    if (!PyUnicode_Check(text) || !PyUnicode_IS_COMPACT_ASCII(text))
        return NULL;
    const char *characters = PyUnicode_DATA(text);
    return strlen(characters) == (size_t)PyUnicode_GET_LENGTH(text) ? characters : NULL;
}

PyObject *ke_file_facts(PyObject *Py_UNUSED(module), PyObject *args) {
    int folder;
    PyObject *names;
    if (!PyArg_ParseTuple(args, "iO!", &folder, &PyTuple_Type, &names))
        return NULL;
    PyObject *all = PyList_New(PyTuple_GET_SIZE(names));
    for (Py_ssize_t i = 0; all && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *facts = facts_of(folder, plain_text(PyTuple_GET_ITEM(names, i)));
        if (facts)
            PyList_SET_ITEM(all, i, facts);
        else
            Py_CLEAR(all);
    }
    return all;
}

static duplicate read_duplicate(PyObject *fields) {
    duplicate wanted = {.descriptor = -1};
    if (PyTuple_Check(fields) && PyTuple_GET_SIZE(fields) == 4 &&
        PyTuple_GET_ITEM(fields, 3) == Py_True &&
        (wanted.version = plain_text(PyTuple_GET_ITEM(fields, 2))) &&
        (wanted.target = plain_text(PyTuple_GET_ITEM(fields, 1))))
        wanted.source = plain_text(PyTuple_GET_ITEM(fields, 0));
    return wanted;
}

PyObject *ke_link_versions(PyObject *Py_UNUSED(module), PyObject *args) {
    int folder, descriptors, turn;
    PyObject *wanted;
    if (!PyArg_ParseTuple(args, "iiiO!", &folder, &descriptors, &turn, &PyTuple_Type, &wanted))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(wanted);
    if (count > MOST_OPEN)
        return PyErr_Format(PyExc_ValueError, "expected at most %d files", MOST_OPEN);
    PyObject *linked = PyList_New(count);
    if (!linked)
        return NULL;
    duplicate all[MOST_OPEN];
    for (Py_ssize_t i = 0; i < count; i++)
        all[i] = read_duplicate(PyTuple_GET_ITEM(wanted, i));
    Py_BEGIN_ALLOW_THREADS
    link_all(folder, descriptors, turn, all, all + count);
    Py_END_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++)
        PyList_SET_ITEM(linked, i, PyBool_FromLong(all[i].is_linked));
    return linked;
}
