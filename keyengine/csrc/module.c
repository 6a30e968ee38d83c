#include "native.h"

ke_kernel ke_kernels[KE_MAX_KERNELS];
int ke_kernel_count;

static PyObject *kernel_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(ke_kernel_count);
    for (int i = 0; names && i < ke_kernel_count; i++) {
        PyObject *name = PyUnicode_FromString(ke_kernels[i].name);
        if (name)
            PyTuple_SET_ITEM(names, i, name);
        else
            Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"kernels", kernel_names, METH_NOARGS, NULL},
    {"pack_ints", ke_pack_ints, METH_O, NULL},
    {"pack_buffer", ke_pack_buffer, METH_VARARGS, NULL},
    {"pack_json", ke_pack_json, METH_O, NULL},
    {"chain", ke_chain, METH_VARARGS, NULL},
    {"tuple_step", ke_tuple_step, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "keyengine._native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    ke_kernel_count = ke_detect_kernels(ke_kernels);
    return PyModule_Create(&definition);
}
