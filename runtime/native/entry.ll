; The entry point: a built-in function of Python that gathers a stage's buffers and runs it. It costs a third
; of the same work done in Python and through ctypes, and uses only the stable ABI.
;
; Its `self` is a tuple, which steps.py writes:
;   0: bytes that hold a %Route
;   1: a tuple with an item for each buffer, of which the first is the workspace
;   2: a function that gives the address of the pool
;   3: a function that takes the workspace back
;   4: the owner of the table and of its kernels, which must live as long as this function

%Route = type {
  ptr,          ; 0: the %Table
  i64,          ; 1: the number of buffers
  i64,          ; 2: the first buffer that is a result
  [0 x i64]     ; 3: for each buffer, its place among the caller's values, -1 for its item, or -2 to call that
}

@entry_name = private constant [6 x i8] c"entry\00"
; A PyMethodDef. 8 is METH_O.
@entry_method = private global { ptr, ptr, i32, ptr } { ptr @entry_name, ptr @enter, i32 8, ptr null }

declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PySequence_List(ptr)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare ptr @PyList_GetSlice(ptr, i64, i64)
declare ptr @Py_BuildValue(ptr, ...)
declare void @PyErr_Clear()
; These two accept null.
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

; As a format of Py_BuildValue, it gives None.
@no_values = private constant [1 x i8] zeroinitializer

define ptr @make_entry(ptr %self) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @entry_method, ptr %self, ptr null)
  ret ptr %function
}

; Gives the list of results, or None if a buffer does not fit its slot, in which case nothing has run.
; What a signal handler or the functions in %self raise, it raises.
define internal ptr @enter(ptr %self, ptr %values) nounwind {
entry:
  %route.bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %items = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %find_pool = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  %take_back = call ptr @PyTuple_GetItem(ptr %self, i64 3)
  %route = call ptr @PyBytes_AsString(ptr %route.bytes)
  %pool.int = call ptr @PyObject_CallNoArgs(ptr %find_pool)
  %no_pool = icmp eq ptr %pool.int, null
  br i1 %no_pool, label %raise, label %gather
gather:
  %pool = call ptr @PyLong_AsVoidPtr(ptr %pool.int)
  call void @Py_DecRef(ptr %pool.int)
  %buffers = call ptr @gather_buffers(ptr %route, ptr %items, ptr %values)
  %no_buffers = icmp eq ptr %buffers, null
  br i1 %no_buffers, label %raise, label %run
run:
  %table = load ptr, ptr %route
  %unfit = call i64 @run_stage(ptr %table, ptr %buffers, ptr %pool)
  %interrupted = icmp eq i64 %unfit, -2
  br i1 %interrupted, label %exit, label %tidy
tidy:
  ; Memory that is not contiguous has set an error.
  call void @PyErr_Clear()
  %workspace = call ptr @PyList_GetItem(ptr %buffers, i64 0)
  %taken = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %take_back, ptr %workspace, ptr null)
  %refused = icmp eq ptr %taken, null
  call void @Py_DecRef(ptr %taken)
  br i1 %refused, label %exit, label %answer
answer:
  %ran = icmp eq i64 %unfit, -1
  br i1 %ran, label %results, label %decline
results:
  %count.at = getelementptr %Route, ptr %route, i64 0, i32 1
  %first.at = getelementptr %Route, ptr %route, i64 0, i32 2
  %count = load i64, ptr %count.at
  %first = load i64, ptr %first.at
  %list = call ptr @PyList_GetSlice(ptr %buffers, i64 %first, i64 %count)
  br label %exit
decline:
  %none = call ptr (ptr, ...) @Py_BuildValue(ptr @no_values)
  br label %exit
exit:
  %result = phi ptr [ null, %run ], [ null, %tidy ], [ %list, %results ], [ %none, %decline ]
  call void @Py_DecRef(ptr %buffers)
  ret ptr %result
raise:
  ret ptr null
}

; Gives a new list, which keeps each buffer alive whatever other threads do to %values, or null on an error.
define internal ptr @gather_buffers(ptr %route, ptr %items, ptr %values) nounwind {
entry:
  %count.at = getelementptr %Route, ptr %route, i64 0, i32 1
  %count = load i64, ptr %count.at
  ; Python code runs while the list is filled, so it starts as a copy and never holds a null.
  %buffers = call ptr @PySequence_List(ptr %items)
  %no_list = icmp eq ptr %buffers, null
  br i1 %no_list, label %fail, label %each_buffer
each_buffer:
  %number = phi i64 [ 0, %entry ], [ %next, %choose ], [ %next, %put ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %choose, label %exit
choose:
  %next = add i64 %number, 1
  %place.at = getelementptr %Route, ptr %route, i64 0, i32 3, i64 %number
  %place = load i64, ptr %place.at
  switch i64 %place, label %pick [ i64 -1, label %each_buffer  i64 -2, label %make ]
pick:
  %picked = call ptr @PyList_GetItem(ptr %values, i64 %place)
  call void @Py_IncRef(ptr %picked)
  br label %check
make:
  %maker = call ptr @PyTuple_GetItem(ptr %items, i64 %number)
  %made = call ptr @PyObject_CallNoArgs(ptr %maker)
  br label %check
check:
  %buffer = phi ptr [ %picked, %pick ], [ %made, %make ]
  %raised = icmp eq ptr %buffer, null
  br i1 %raised, label %fail, label %put
put:
  call i32 @PyList_SetItem(ptr %buffers, i64 %number, ptr %buffer)
  br label %each_buffer
fail:
  call void @Py_DecRef(ptr %buffers)
  ret ptr null
exit:
  ret ptr %buffers
}
