; A whole aarch64 program around an export that has one size, one input and one output. There is no C compiler for it.
; Its standard input is a file with the size, the two arrays' lengths, and the arrays. It exits with the status.

@path = private constant [14 x i8] c"model.weights\00"

declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare void @_exit(i32)
declare i32 @model_open(ptr, i32, ptr)
declare i32 @model_run(ptr, ptr, ptr, ptr)

define void @_start() nounwind {
entry:
  %handle.at = alloca ptr
  %buffers = alloca { ptr, i64, ptr, i64 }
  %opening = call i32 @model_open(ptr @path, i32 3, ptr %handle.at)
  %opened = icmp eq i32 %opening, 0
  br i1 %opened, label %run, label %exit
run:
  %bytes = call i64 @lseek(i32 0, i64 0, i32 2)
  %file = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 1, i32 0, i64 0) ; Readable, writable and shared.
  %words = load [3 x i64], ptr %file
  %input.bytes = extractvalue [3 x i64] %words, 1
  %output.bytes = extractvalue [3 x i64] %words, 2
  %input = getelementptr i64, ptr %file, i64 3
  %output = getelementptr i8, ptr %input, i64 %input.bytes
  %b0 = insertvalue { ptr, i64, ptr, i64 } zeroinitializer, ptr %input, 0
  %b1 = insertvalue { ptr, i64, ptr, i64 } %b0, i64 %input.bytes, 1
  %b2 = insertvalue { ptr, i64, ptr, i64 } %b1, ptr %output, 2
  %b3 = insertvalue { ptr, i64, ptr, i64 } %b2, i64 %output.bytes, 3
  store { ptr, i64, ptr, i64 } %b3, ptr %buffers
  %handle = load ptr, ptr %handle.at
  %running = call i32 @model_run(ptr %handle, ptr %file, ptr %buffers, ptr null)
  br label %exit
exit:
  %status = phi i32 [ %opening, %entry ], [ %running, %run ]
  call void @_exit(i32 %status)
  unreachable
}

; The C library has this only in the static part that a compiler would bring. The program never forks.
define i32 @pthread_atfork(ptr %before, ptr %parent, ptr %child) nounwind {
  ret i32 0
}
