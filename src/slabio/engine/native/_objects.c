/* Whole small files, read and written with one release of the GIL.
 *
 * This module is optional, and takes only the common case. Whatever goes wrong here is tried
 * again by folders.py, which raises the error.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define MISSING (-1)
#define MOST_FILES 256
#define MOST_WAITING 16

typedef struct {
    int descriptor;
    Py_ssize_t number, start;
} Waiting;

/* Reads what the page cache has. For the rest, this only starts the disk. */
static ssize_t read_cached(int descriptor, char *buffer, size_t size)
{
#ifdef RWF_NOWAIT
    struct iovec part = {buffer, size};
    return preadv2(descriptor, &part, 1, 0, RWF_NOWAIT);
#else
    return pread(descriptor, buffer, size, 0);
#endif
}

/* Returns how many of the files were read. The disk reads those that are not cached in parallel. */
static Py_ssize_t read_all(const char *path, Py_ssize_t count, char *buffer, Py_ssize_t free_bytes,
                           Py_ssize_t limit, Py_ssize_t *sizes)
{
    Waiting waiting[MOST_WAITING];
    Py_ssize_t done = 0, end = 0;
    int waits = 0;
    for (; done < count && waits < MOST_WAITING; done++, path += strlen(path) + 1) {
        struct stat status;
        int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (descriptor < 0) {
            if (errno != ENOENT)
                break;
            sizes[done] = MISSING;
            continue;
        }
        if (fstat(descriptor, &status) || !S_ISREG(status.st_mode) || status.st_size > limit
            || status.st_size > free_bytes - end) {
            close(descriptor);
            break;
        }
        sizes[done] = status.st_size;
        if (read_cached(descriptor, buffer + end, sizes[done]) == sizes[done])
            close(descriptor);
        else
            waiting[waits++] = (Waiting){descriptor, done, end};
        end += sizes[done];
    }
    for (Waiting *file = waiting; file < waiting + waits; file++) {
        Py_ssize_t size = sizes[file->number];
        if (file->number < done && pread(file->descriptor, buffer + file->start, size, 0) != size)
            done = file->number;
        close(file->descriptor);
    }
    return done;
}

static PyObject *read_files(PyObject *module, PyObject *arguments)
{
    Py_ssize_t limit, count = 0, sizes[MOST_FILES];
    Py_buffer names, buffer;
    /* Formats with '#' need PY_SSIZE_T_CLEAN on Python 3.11. The headers of 3.13 and later ignore
     * that macro, so a wheel built with them would fail on 3.11. */
    if (!PyArg_ParseTuple(arguments, "y*w*n", &names, &buffer, &limit))
        return NULL;
    const char *paths = names.buf;
    for (Py_ssize_t i = 0; i < names.len && count < MOST_FILES; i++)
        count += !paths[i];
    Py_BEGIN_ALLOW_THREADS
    count = read_all(paths, count, buffer.buf, buffer.len, limit, sizes);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&names);
    PyBuffer_Release(&buffer);
    PyObject *result = PyList_New(count);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *size = PyLong_FromSsize_t(sizes[i]);
        if (!size || PyList_SetItem(result, i, size))
            Py_CLEAR(result);
    }
    return result;
}

/* Makes the missing folders that lead to `path`, which is cut short and restored on the way. */
static bool make_parents(char *path)
{
    char *slash = strrchr(path, '/');
    if (!slash || slash == path)
        return false;
    *slash = '\0';
    bool is_there = !mkdir(path, 0777) || errno == EEXIST
                    || (errno == ENOENT && make_parents(path)
                        && (!mkdir(path, 0777) || errno == EEXIST));
    *slash = '/';
    return is_there;
}

static int create(const char *path)
{
    const int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
    char copy[PATH_MAX];
    int descriptor = open(path, flags, 0666);
    if (descriptor >= 0 || errno != ENOENT || strlen(path) >= PATH_MAX)
        return descriptor;
    return make_parents(strcpy(copy, path)) ? open(path, flags, 0666) : -1;
}

/* On a failure, no file is left under `path`, and `target` is as it was. */
static int write_one(const char *path, const char *target, const char *data, Py_ssize_t size)
{
    int descriptor = create(path);
    if (descriptor < 0)
        return 0;
    int whole = write(descriptor, data, size) == size;
    if (!close(descriptor) && whole && (!*target || !rename(path, target)))
        return 1;
    unlink(path);
    return 0;
}

typedef struct {
    const char *path, *target;
    Py_buffer data;
} File;

static PyObject *write_files(PyObject *module, PyObject *list)
{
    File files[MOST_FILES];
    Py_ssize_t wanted = PyList_Size(list), count = 0, done = 0;
    for (; count < wanted && count < MOST_FILES; count++) {
        File *file = &files[count];
        PyObject *item = PyList_GetItem(list, count);
        if (!PyArg_ParseTuple(item, "yyy*", &file->path, &file->target, &file->data))
            break;
    }
    bool parsed = !PyErr_Occurred();
    Py_BEGIN_ALLOW_THREADS
    for (File *file = files; parsed && done < count; file++, done++)
        if (!write_one(file->path, file->target, file->data.buf, file->data.len))
            break;
    Py_END_ALLOW_THREADS
    while (count)
        PyBuffer_Release(&files[--count].data);
    return parsed ? PyLong_FromSsize_t(done) : NULL;
}

static PyMethodDef methods[] = {
    {"read_files", read_files, METH_VARARGS, NULL},
    {"write_files", write_files, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_objects", NULL, 0, methods};

PyMODINIT_FUNC PyInit__objects(void)
{
    return PyModuleDef_Init(&definition);
}
