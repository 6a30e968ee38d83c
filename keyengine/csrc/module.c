#include "native.h"

static ke_kernel kernels[KE_MAX_KERNELS];
static int kernel_count;

int ke_has_arguments(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, given);
    return given == wanted;
}

int ke_read_sizes(PyObject *const *numbers, int count, Py_ssize_t *out) {
    for (int i = 0; i < count; i++)
        if ((out[i] = PyLong_AsSsize_t(numbers[i])) < 0) {
            if (!PyErr_Occurred())
                PyErr_SetString(PyExc_ValueError, "a size or a position is negative");
            return 0;
        }
    return 1;
}

const ke_kernel *ke_read_kernel(PyObject *index) {
    Py_ssize_t at;
    if (!ke_read_sizes(&index, 1, &at))
        return NULL;
    if (at < kernel_count)
        return &kernels[at];
    PyErr_SetString(PyExc_ValueError, "no such kernel");
    return NULL;
}

static PyObject *kernel_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(kernel_count);
    for (int i = 0; names && i < kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(kernels[i].name);
        if (name)
            PyTuple_SET_ITEM(names, i, name);
        else
            Py_CLEAR(names);
    }
    return names;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))ke_##name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    {"kernels", kernel_names, METH_NOARGS, NULL},
    {"pack_ints", ke_pack_ints, METH_O, NULL},
    {"pack_buffer", ke_pack_buffer, METH_VARARGS, NULL},
    {"pack_json", ke_pack_json, METH_O, NULL},
    FAST(chain),
    FAST(chunks),
    FAST(digest_rows),
    FAST(row_keys),
    FAST(spell),
    FAST(split),
    FAST(last_words),
    FAST(repeat_each),
    FAST(find_tokens),
    {"tuple_step", ke_tuple_step, METH_VARARGS, NULL},
    {"tuple_chain", ke_tuple_chain, METH_VARARGS, NULL},
    {"file_facts", ke_file_facts, METH_VARARGS, NULL},
    {"link_versions", ke_link_versions, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "keyengine._native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    ke_kernel found[KE_MAX_KERNELS];
    int found_count = ke_detect_kernels(found);
    kernel_count = 0;
    /* This compiler and this CPU may never have met in a test, and a wrong digest is stored. */
    for (int i = 0; i < found_count; i++) {
        if (ke_kernel_is_right(&found[i]))
            kernels[kernel_count++] = found[i];
        else if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                                  "keyengine's %s kernel gives wrong digests here, and is not used",
                                  found[i].name) < 0)
            return NULL;
    }
    return PyModule_Create(&definition);
}
