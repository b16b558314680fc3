; The functions of an exported model, around the runtime's pool, executor and calculator. model.h.in describes them.
;
; object_file.py adds the model's own data, and puts a number for each name that follows a dollar sign.
; The numbers that go to the C library are Linux's, which are the same on both architectures.

%Handle = type {
  ptr,          ; 0: the mapped file of weights
  i64,          ; 1: the number of threads
  ptr,          ; 2: a workspace that no run is using, or null
  i64           ; 3: the number of runs that have drawn a key
}
%Buffer = type { ptr, i64 }
%Formulas = type {
  ptr,          ; 0: the words as they are before the calculator runs
  i64,          ; 1: their bytes
  ptr,          ; 2: the instructions
  i64,          ; 3: their number
  i64,          ; 4: the word for the number of threads, which the named sizes follow
  i64           ; 5: the bytes of those sizes
}
%Stage = type {
  %Formulas,    ; 0: its words begin with a %Table
  ptr,          ; 1: a %Source for each buffer that the table may name
  i64,          ; 2: the word at which its conditions begin
  i64           ; 3: their number
}
%Source = type {
  i64,          ; 0: one of the caller's buffers, or -1 for the workspace, -2 the weights, -3 the words, -4 the %Reserved
  i64           ; 1: an offset into it
}
; It fails if its count is not zero, and its scalar is at least its limit.
%Condition = type {
  i64,          ; 0: the word that holds the scalar
  i64,          ; 1: the count
  i64,          ; 2: the limit
  i64           ; 3: the status if it fails
}
; The words of @shapes are one of these for each array.
%Shape = type {
  i64,          ; 0: its bytes
  i64,          ; 1: its rank
  [$MAX_RANK x i64]
}
; The inputs and outputs of a call that its caller does not see.
%Reserved = type {
  [2 x i64],    ; 0: the random key
  [$FOUND_AXES x i64] ; 1: the length of each of @found_axes
}
; An axis whose length depends on data.
%FoundAxis = type {
  i64,          ; 0: the array
  i64,          ; 1: the axis
  i64           ; 2: the bytes of an element
}

; By their numbers of threads. All handles share them, and they last as long as the process.
@pools = internal global [$POOLS x ptr] zeroinitializer
@watches_forks = internal global i8 0

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memmove(ptr, ptr, i64)
declare i32 @getentropy(ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @open(ptr, i32, ...)
declare i32 @close(i32)
declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sigfillset(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @_setjmp(ptr) returns_twice

define i32 @model_open(ptr %path, i32 %asked, ptr %result) nounwind {
entry:
  %no_result = icmp eq ptr %result, null
  br i1 %no_result, label %bad_argument, label %arguments
arguments:
  store ptr null, ptr %result
  %no_path = icmp eq ptr %path, null
  %too_many = icmp uge i32 %asked, $POOLS
  %is_bad = or i1 %no_path, %too_many
  br i1 %is_bad, label %bad_argument, label %cpu
cpu:
  %suits = call i1 @cpu_suits()
  br i1 %suits, label %allocate, label %bad_cpu
allocate:
  %handle = call ptr @malloc(i64 32)
  %no_handle = icmp eq ptr %handle, null
  br i1 %no_handle, label %no_memory, label %map
map:
  %weights = call ptr @map_weights(ptr %path)
  %threads = call i64 @thread_count(i32 %asked)
  %mapped = insertvalue %Handle zeroinitializer, ptr %weights, 0
  %filled = insertvalue %Handle %mapped, i64 %threads, 1
  store %Handle %filled, ptr %handle
  %no_weights = icmp eq ptr %weights, null
  br i1 %no_weights, label %fail, label %each_stage
each_stage:
  %number = phi i64 [ 0, %map ], [ %next, %prepare ]
  %more = icmp ult i64 %number, $PREPARE_STAGES
  br i1 %more, label %prepare, label %done
prepare:
  %stage = getelementptr %Stage, ptr @prepare_stages, i64 %number
  %status = call i32 @run_stage(ptr %handle, ptr %stage, ptr null, ptr null, ptr null)
  %next = add i64 %number, 1
  %prepared = icmp eq i32 %status, $OK
  br i1 %prepared, label %each_stage, label %fail
done:
  store ptr %handle, ptr %result
  ret i32 $OK
fail:
  %failure = phi i32 [ $BAD_WEIGHTS, %map ], [ %status, %prepare ]
  call void @release(ptr %handle)
  ret i32 %failure
bad_argument:
  ret i32 $BAD_ARGUMENT
bad_cpu:
  ret i32 $BAD_CPU
no_memory:
  ret i32 $NO_MEMORY
}

define void @model_close(ptr %handle) nounwind {
entry:
  %absent = icmp eq ptr %handle, null
  br i1 %absent, label %exit, label %release
release:
  call void @release(ptr %handle)
  br label %exit
exit:
  ret void
}

define i32 @model_shape(ptr %sizes, i32 %array, ptr %result) nounwind {
entry:
  %words.at = alloca ptr
  %no_array = icmp uge i32 %array, $ARRAYS
  %no_result = icmp eq ptr %result, null
  %is_bad = or i1 %no_array, %no_result
  br i1 %is_bad, label %exit, label %find
find:
  %status = call i32 @find_shapes(ptr %sizes, ptr %words.at)
  %found = icmp eq i32 %status, $OK
  br i1 %found, label %copy, label %exit
copy:
  %words = load ptr, ptr %words.at
  %shape.at = getelementptr %Shape, ptr %words, i32 %array
  %shape = load %Shape, ptr %shape.at
  store %Shape %shape, ptr %result
  call void @free(ptr %words)
  br label %exit
exit:
  %answer = phi i32 [ $BAD_ARGUMENT, %entry ], [ %status, %find ], [ $OK, %copy ]
  ret i32 %answer
}

define i32 @model_run(ptr %handle, ptr %sizes, ptr %buffers, ptr %layouts) nounwind {
entry:
  %words.at = alloca ptr
  %no_handle = icmp eq ptr %handle, null
  %no_buffers = icmp eq ptr %buffers, null
  %no_layouts = icmp eq ptr %layouts, null
  %finds_lengths = icmp ne i64 $FOUND_AXES, 0
  %loses_lengths = and i1 %no_layouts, %finds_lengths
  %is_null = or i1 %no_handle, %no_buffers
  %is_bad = or i1 %is_null, %loses_lengths
  br i1 %is_bad, label %exit, label %find
find:
  %finding = call i32 @find_shapes(ptr %sizes, ptr %words.at)
  %found = icmp eq i32 %finding, $OK
  br i1 %found, label %run, label %exit
run:
  %shapes = load ptr, ptr %words.at
  %status = call i32 @run_call(ptr %handle, ptr %sizes, ptr %buffers, ptr %shapes)
  br i1 %no_layouts, label %free, label %report
report:
  call ptr @memcpy(ptr %layouts, ptr %shapes, i64 ptrtoint (ptr getelementptr (%Shape, ptr null, i64 $ARRAYS) to i64))
  br label %free
free:
  call void @free(ptr %shapes)
  br label %exit
exit:
  %answer = phi i32 [ $BAD_ARGUMENT, %entry ], [ %finding, %find ], [ %status, %free ]
  ret i32 %answer
}

; Puts the lengths that it finds into %shapes. A form that runs after a guard has tripped gets the same random key.
define internal i32 @run_call(ptr %handle, ptr %sizes, ptr %buffers, ptr %shapes) nounwind {
entry:
  %reserved = alloca %Reserved
  %fit = call i1 @buffers_fit(ptr %buffers, ptr %shapes)
  br i1 %fit, label %fitting, label %exit
fitting:
  br i1 $DRAWS, label %draw, label %each_form
draw:
  %runs.at = getelementptr %Handle, ptr %handle, i64 0, i32 3
  %runs = atomicrmw add ptr %runs.at, i64 1 monotonic
  %stream.at = getelementptr %Reserved, ptr %reserved, i64 0, i32 0, i64 1
  store i64 %runs, ptr %stream.at
  %error = call i32 @getentropy(ptr %reserved, i64 8)
  %has_key = icmp eq i32 %error, 0
  br i1 %has_key, label %each_form, label %exit
each_form:
  %stage = phi ptr [ @call_stages, %fitting ], [ @call_stages, %draw ], [ %next_stage, %each_form ]
  %status = call i32 @run_stage(ptr %handle, ptr %stage, ptr %sizes, ptr %buffers, ptr %reserved)
  %next_stage = getelementptr %Stage, ptr %stage, i64 1
  switch i32 %status, label %exit [ i32 $AS_WRITTEN, label %each_form  i32 $OK, label %each_axis ]
each_axis:
  %number = phi i64 [ 0, %each_form ], [ %next, %trim ]
  %more = icmp ult i64 %number, $FOUND_AXES
  br i1 %more, label %trim, label %exit
trim:
  %found = getelementptr %FoundAxis, ptr @found_axes, i64 %number
  %length.at = getelementptr %Reserved, ptr %reserved, i64 0, i32 1, i64 %number
  %length = load i64, ptr %length.at
  call void @trim_axis(ptr %found, i64 %length, ptr %buffers, ptr %shapes)
  %next = add i64 %number, 1
  br label %each_axis
exit:
  %answer = phi i32 [ $BAD_BUFFER, %entry ], [ $NO_ENTROPY, %draw ], [ %status, %each_form ], [ $OK, %each_axis ]
  ret i32 %answer
}

; Cuts an output to a length along one axis, and moves what is left together.
define internal void @trim_axis(ptr %found, i64 %wanted, ptr %buffers, ptr %shapes) nounwind {
entry:
  %fields = load %FoundAxis, ptr %found
  %array = extractvalue %FoundAxis %fields, 0
  %axis = extractvalue %FoundAxis %fields, 1
  %element_bytes = extractvalue %FoundAxis %fields, 2
  %data.at = getelementptr %Buffer, ptr %buffers, i64 %array
  %shape = getelementptr %Shape, ptr %shapes, i64 %array
  %room.at = getelementptr %Shape, ptr %shape, i64 0, i32 2, i64 %axis
  %data = load ptr, ptr %data.at
  %bytes = load i64, ptr %shape
  %room = load i64, ptr %room.at
  %length = call i64 @llvm.umin.i64(i64 %wanted, i64 %room)
  br label %each_axis
each_axis: ; The axes beyond an array's rank have a length of 1.
  %previous = phi i64 [ %axis, %entry ], [ %inner, %widen ]
  %stride = phi i64 [ %element_bytes, %entry ], [ %wider, %widen ]
  %inner = add i64 %previous, 1
  %more_axes = icmp ult i64 %inner, $MAX_RANK
  br i1 %more_axes, label %widen, label %measure
widen:
  %extent.at = getelementptr %Shape, ptr %shape, i64 0, i32 2, i64 %inner
  %extent = load i64, ptr %extent.at
  %wider = mul i64 %stride, %extent
  br label %each_axis
measure:
  %padded_row = mul i64 %stride, %room
  %row = mul i64 %stride, %length
  br label %each_row
each_row:
  %read = phi i64 [ 0, %measure ], [ %read.next, %move ]
  %written = phi i64 [ 0, %measure ], [ %written.next, %move ]
  %more_rows = icmp ult i64 %read, %bytes
  br i1 %more_rows, label %move, label %exit
move:
  %from = getelementptr i8, ptr %data, i64 %read
  %to = getelementptr i8, ptr %data, i64 %written
  call ptr @memmove(ptr %to, ptr %from, i64 %row)
  %read.next = add i64 %read, %padded_row
  %written.next = add i64 %written, %row
  br label %each_row
exit:
  store i64 %length, ptr %room.at
  store i64 %written, ptr %shape
  ret void
}

; Gives null unless the file has the length, the stamp and the checksum of the one that was exported.
define internal ptr @map_weights(ptr %path) nounwind {
entry:
  %file = call i32 (ptr, i32, ...) @open(ptr %path, i32 524288) ; O_RDONLY | O_CLOEXEC
  %opened = icmp sge i32 %file, 0
  br i1 %opened, label %measure, label %fail
measure:
  %bytes = call i64 @lseek(i32 %file, i64 0, i32 2)
  %is_whole = icmp eq i64 %bytes, $WEIGHT_BYTES
  br i1 %is_whole, label %map, label %close
map:
  %mapped = call ptr @mmap(ptr null, i64 %bytes, i32 $PROTECTION, i32 2, i32 %file, i64 0) ; MAP_PRIVATE
  br label %close
close:
  %weights = phi ptr [ inttoptr (i64 -1 to ptr), %measure ], [ %mapped, %map ]
  call i32 @close(i32 %file)
  %failed = icmp eq ptr %weights, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %fail, label %compare
compare:
  %order = call i32 @memcmp(ptr %weights, ptr @stamp, i64 $STAMP_BYTES)
  %is_ours = icmp eq i32 %order, 0
  br i1 %is_ours, label %verify, label %unmap
verify:
  %is_intact = call i1 @has_checksum(ptr %weights)
  br i1 %is_intact, label %done, label %unmap
done:
  ret ptr %weights
unmap:
  call i32 @munmap(ptr %weights, i64 $WEIGHT_BYTES)
  br label %fail
fail:
  ret ptr null
}

; As `WeightsFile.checksum`, over the lines of 64 bytes that follow the stamp.
define internal i1 @has_checksum(ptr %weights) nounwind {
entry:
  br label %each_line
each_line:
  %offset = phi i64 [ $STAMP_BYTES, %entry ], [ %next, %add ]
  %sums = phi <8 x i64> [ zeroinitializer, %entry ], [ %new_sums, %add ]
  %totals = phi <8 x i64> [ zeroinitializer, %entry ], [ %new_totals, %add ]
  %more = icmp ult i64 %offset, $WEIGHT_BYTES
  br i1 %more, label %add, label %compare
add:
  %line.at = getelementptr i8, ptr %weights, i64 %offset
  %line = load <8 x i64>, ptr %line.at, align 64
  %high = lshr <8 x i64> %line, splat (i64 32)
  %folded = xor <8 x i64> %line, %high
  %new_sums = add <8 x i64> %sums, %folded
  %new_totals = add <8 x i64> %totals, %new_sums
  %next = add i64 %offset, 64
  br label %each_line
compare:
  %actual = shufflevector <8 x i64> %sums, <8 x i64> %totals, <16 x i32> <
    i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7, i32 8, i32 9, i32 10, i32 11, i32 12, i32 13, i32 14, i32 15>
  %expected = load <16 x i64>, ptr @checksum, align 8
  %alike = icmp eq <16 x i64> %actual, %expected
  %all = call i1 @llvm.vector.reduce.and.v16i1(<16 x i1> %alike)
  ret i1 %all
}

define internal void @release(ptr %handle) nounwind {
entry:
  %fields = load %Handle, ptr %handle
  %weights = extractvalue %Handle %fields, 0
  %workspace = extractvalue %Handle %fields, 2
  call void @free(ptr %workspace)
  call void @free(ptr %handle)
  %absent = icmp eq ptr %weights, null
  br i1 %absent, label %exit, label %unmap
unmap:
  call i32 @munmap(ptr %weights, i64 $WEIGHT_BYTES)
  br label %exit
exit:
  ret void
}

; 0 stands for the number of cores that this thread may run on.
define internal i64 @thread_count(i32 %asked) nounwind {
  %set = alloca i$MAX_THREADS
  store i$MAX_THREADS 1, ptr %set ; It stays if the system has more cores than the set has bits.
  call i32 @sched_getaffinity(i32 0, i64 ptrtoint (ptr getelementptr (i$MAX_THREADS, ptr null, i64 1) to i64), ptr %set)
  %bits = load i$MAX_THREADS, ptr %set
  %ones = call i$MAX_THREADS @llvm.ctpop.i$MAX_THREADS(i$MAX_THREADS %bits)
  %cores = trunc i$MAX_THREADS %ones to i32
  %is_default = icmp eq i32 %asked, 0
  %threads = select i1 %is_default, i32 %cores, i32 %asked
  %wide = zext i32 %threads to i64
  ret i64 %wide
}

; Starts the pool at its first use. Gives null while another thread does so.
define internal ptr @find_pool(i64 %threads) nounwind {
entry:
  %all = alloca [16 x i64]
  %before = alloca [16 x i64]
  %pool.at = getelementptr ptr, ptr @pools, i64 %threads
  %swap = cmpxchg ptr %pool.at, ptr null, ptr @pools acquire acquire ; The table's own address marks a start.
  %is_first = extractvalue { ptr, i1 } %swap, 1
  br i1 %is_first, label %watch, label %known
known:
  %found = extractvalue { ptr, i1 } %swap, 0
  %is_starting = icmp eq ptr %found, @pools
  %ready = select i1 %is_starting, ptr null, ptr %found
  ret ptr %ready
watch:
  %watched = atomicrmw xchg ptr @watches_forks, i8 1 monotonic
  %is_watched = trunc i8 %watched to i1
  br i1 %is_watched, label %start, label %register
register:
  call i32 @pthread_atfork(ptr null, ptr null, ptr @forget_pools)
  br label %start
start:
  ; Workers inherit the mask, so none of the application's signals goes to them. 2 is SIG_SETMASK.
  call i32 @sigfillset(ptr %all)
  call i32 @pthread_sigmask(i32 2, ptr %all, ptr %before)
  %pool = call ptr @start_pool(i64 %threads)
  call i32 @pthread_sigmask(i32 2, ptr %before, ptr null)
  store atomic ptr %pool, ptr %pool.at release, align 8
  ret ptr %pool
}

; No worker survives a fork, so the child starts its own.
define internal void @forget_pools() nounwind {
  call ptr @memset(ptr @pools, i32 0, i64 ptrtoint (ptr getelementptr (ptr, ptr null, i64 $POOLS) to i64))
  ret void
}

; Gives words that the caller must free, or null if they or a result do not fit in memory.
define internal ptr @evaluate(ptr %formulas, i64 %threads, ptr %sizes) nounwind {
entry:
  %fields = load %Formulas, ptr %formulas
  %initial = extractvalue %Formulas %fields, 0
  %bytes = extractvalue %Formulas %fields, 1
  %instructions = extractvalue %Formulas %fields, 2
  %count = extractvalue %Formulas %fields, 3
  %first_symbol = extractvalue %Formulas %fields, 4
  %size_bytes = extractvalue %Formulas %fields, 5
  %words = call ptr @malloc(i64 %bytes)
  %failed = icmp eq ptr %words, null
  br i1 %failed, label %fail, label %fill
fill:
  call ptr @memcpy(ptr %words, ptr %initial, i64 %bytes)
  %threads.at = getelementptr i64, ptr %words, i64 %first_symbol
  %sizes.at = getelementptr i64, ptr %threads.at, i64 1
  store i64 %threads, ptr %threads.at
  call void @llvm.memcpy.p0.p0.i64(ptr %sizes.at, ptr %sizes, i64 %size_bytes, i1 false)
  %answer = call i64 @calculate(ptr %instructions, i64 %count, ptr %words)
  %fits = icmp ne i64 %answer, 0
  br i1 %fits, label %done, label %fail
done:
  ret ptr %words
fail:
  call void @free(ptr %words)
  ret ptr null
}

; Gives a status. If that is good, %result has the words of @shapes, which the caller must free.
define internal i32 @find_shapes(ptr %sizes, ptr %result) nounwind {
entry:
  %absent = icmp eq ptr %sizes, null
  br label %each_size
each_size:
  %number = phi i64 [ 0, %entry ], [ %next, %compare ]
  %more = icmp ult i64 %number, $SIZES
  br i1 %more, label %look, label %evaluate
look:
  br i1 %absent, label %exit, label %compare
compare:
  %size.at = getelementptr i64, ptr %sizes, i64 %number
  %low.at = getelementptr [2 x i64], ptr @ranges, i64 %number, i64 0
  %high.at = getelementptr [2 x i64], ptr @ranges, i64 %number, i64 1
  %size = load i64, ptr %size.at
  %low = load i64, ptr %low.at
  %high = load i64, ptr %high.at
  %above = icmp sge i64 %size, %low
  %below = icmp sle i64 %size, %high
  %within = and i1 %above, %below
  %next = add i64 %number, 1
  br i1 %within, label %each_size, label %exit
evaluate:
  %words = call ptr @evaluate(ptr @shapes, i64 1, ptr %sizes)
  store ptr %words, ptr %result
  %failed = icmp eq ptr %words, null
  %status = select i1 %failed, i32 $NO_MEMORY, i32 $OK
  br label %exit
exit:
  %answer = phi i32 [ $BAD_ARGUMENT, %look ], [ $BAD_SIZE, %compare ], [ %status, %evaluate ]
  ret i32 %answer
}

; An input must have exactly its bytes. An output may have more, and overlaps no other array.
define internal i1 @buffers_fit(ptr %buffers, ptr %shapes) nounwind {
entry:
  br label %each_array
each_array:
  %number = phi i64 [ 0, %entry ], [ %next, %each_other ]
  %more = icmp ult i64 %number, $ARRAYS
  br i1 %more, label %measure, label %exit
measure:
  %next = add i64 %number, 1
  %buffer.at = getelementptr %Buffer, ptr %buffers, i64 %number
  %bytes.at = getelementptr %Shape, ptr %shapes, i64 %number
  %buffer = load %Buffer, ptr %buffer.at
  %bytes = load i64, ptr %bytes.at
  %data = extractvalue %Buffer %buffer, 0
  %given = extractvalue %Buffer %buffer, 1
  %end = getelementptr i8, ptr %data, i64 %bytes
  %is_input = icmp ult i64 %number, $INPUTS
  %is_exact = icmp eq i64 %given, %bytes
  %has_room = icmp uge i64 %given, %bytes
  %is_long_enough = select i1 %is_input, i1 %is_exact, i1 %has_room
  %is_empty = icmp eq i64 %bytes, 0
  %has_data = icmp ne ptr %data, null
  %is_there = or i1 %has_data, %is_empty
  %fits = and i1 %is_long_enough, %is_there
  %others = select i1 %is_input, i64 0, i64 %number
  br i1 %fits, label %each_other, label %exit
each_other:
  %other = phi i64 [ 0, %measure ], [ %other.next, %compare ]
  %more_others = icmp ult i64 %other, %others
  br i1 %more_others, label %compare, label %each_array
compare:
  %other.next = add i64 %other, 1
  %other.data.at = getelementptr %Buffer, ptr %buffers, i64 %other
  %other.bytes.at = getelementptr %Shape, ptr %shapes, i64 %other
  %other.data = load ptr, ptr %other.data.at
  %other.bytes = load i64, ptr %other.bytes.at
  %other.end = getelementptr i8, ptr %other.data, i64 %other.bytes
  %starts_later = icmp ugt ptr %data, %other.data
  %ends_sooner = icmp ult ptr %end, %other.end
  %shared.start = select i1 %starts_later, ptr %data, ptr %other.data
  %shared.end = select i1 %ends_sooner, ptr %end, ptr %other.end
  %overlaps = icmp ult ptr %shared.start, %shared.end
  br i1 %overlaps, label %exit, label %each_other
exit:
  %all_fit = phi i1 [ true, %each_array ], [ false, %measure ], [ false, %compare ]
  ret i1 %all_fit
}

define internal i32 @run_stage(ptr %handle, ptr %stage, ptr %sizes, ptr %buffers, ptr %reserved) nounwind {
entry:
  %threads.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %idle.at = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %words = call ptr @evaluate(ptr %stage, i64 %threads, ptr %sizes)
  %no_words = icmp eq ptr %words, null
  br i1 %no_words, label %exit, label %check
check:
  ; The scalars are still zero, so what fails now has a limit of zero. No kernel may run at such sizes.
  %before = call i32 @first_failure(ptr %stage, ptr %words)
  %may_run = icmp eq i32 %before, $OK
  br i1 %may_run, label %allocate, label %exit
allocate:
  %bytes.at = getelementptr %Table, ptr %words, i64 0, i32 5, i64 0, i32 1
  %bytes = load i64, ptr %bytes.at
  %block = call ptr @take_workspace(ptr %idle.at, i64 %bytes)
  %no_block = icmp eq ptr %block, null
  br i1 %no_block, label %exit, label %run
run:
  %workspace = getelementptr i8, ptr %block, i64 $ALIGNMENT
  %weights = load ptr, ptr %handle
  call void @run_table(ptr %stage, ptr %words, ptr %weights, ptr %workspace, ptr %buffers, ptr %reserved, i64 %threads)
  %displaced = atomicrmw xchg ptr %idle.at, ptr %block acq_rel
  call void @free(ptr %displaced)
  %after = call i32 @first_failure(ptr %stage, ptr %words)
  br label %exit
exit:
  %status = phi i32 [ $NO_MEMORY, %entry ], [ %before, %check ], [ $NO_MEMORY, %allocate ], [ %after, %run ]
  call void @free(ptr %words)
  ret i32 %status
}

; Gives a block, or null. It begins with the length of its workspace, which follows at the next aligned address.
define internal ptr @take_workspace(ptr %idle.at, i64 %bytes) nounwind {
entry:
  %idle = atomicrmw xchg ptr %idle.at, ptr null acq_rel
  %absent = icmp eq ptr %idle, null
  br i1 %absent, label %allocate, label %measure
measure:
  %room = load i64, ptr %idle
  %is_enough = icmp uge i64 %room, %bytes
  br i1 %is_enough, label %exit, label %allocate
allocate:
  call void @free(ptr %idle)
  %whole = udiv i64 %bytes, $ALIGNMENT
  %units = add i64 %whole, 2
  %length = mul i64 %units, $ALIGNMENT
  %new = call ptr @aligned_alloc(i64 $ALIGNMENT, i64 %length)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %exit, label %label
label:
  store i64 %bytes, ptr %new
  br label %exit
exit:
  %block = phi ptr [ %idle, %measure ], [ null, %allocate ], [ %new, %label ]
  ret ptr %block
}

define internal void @run_table(
  ptr %stage, ptr %table, ptr %weights, ptr %workspace, ptr %buffers, ptr %reserved, i64 %threads
) nounwind {
entry:
  %own = alloca [4 x %Buffer]
  %own.end = getelementptr %Buffer, ptr %own, i64 4
  %workspace.at = getelementptr %Buffer, ptr %own.end, i64 -1
  %weights.at = getelementptr %Buffer, ptr %own.end, i64 -2
  %words.at = getelementptr %Buffer, ptr %own.end, i64 -3
  store ptr %workspace, ptr %workspace.at
  store ptr %weights, ptr %weights.at
  store ptr %table, ptr %words.at
  store ptr %reserved, ptr %own
  %sources.at = getelementptr %Stage, ptr %stage, i64 0, i32 1
  %sources = load ptr, ptr %sources.at
  %slots = load i64, ptr %table
  %room = add i64 %slots, 2
  %runtime = alloca %Runtime
  %runtime.at = alloca ptr, i64 %room
  %no_base = getelementptr ptr, ptr %runtime.at, i64 1
  %bases = getelementptr ptr, ptr %runtime.at, i64 2
  store ptr %runtime, ptr %runtime.at
  store ptr null, ptr %no_base
  br label %each_slot
each_slot:
  %slot = phi i64 [ 0, %entry ], [ %next, %each_slot ]
  %place.at = getelementptr %Table, ptr %table, i64 0, i32 5, i64 %slot, i32 0
  %place = load i64, ptr %place.at
  %source.at = getelementptr %Source, ptr %sources, i64 %place
  %source = load %Source, ptr %source.at
  %number = extractvalue %Source %source, 0
  %offset = extractvalue %Source %source, 1
  %is_own = icmp slt i64 %number, 0
  %list = select i1 %is_own, ptr %own.end, ptr %buffers
  %data.at = getelementptr %Buffer, ptr %list, i64 %number
  %data = load ptr, ptr %data.at
  %base = getelementptr i8, ptr %data, i64 %offset
  %base.at = getelementptr ptr, ptr %bases, i64 %slot
  store ptr %base, ptr %base.at
  %next = add i64 %slot, 1
  %more = icmp ult i64 %next, %slots
  br i1 %more, label %each_slot, label %choose
choose:
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %run, label %share
share:
  %found = call ptr @find_pool(i64 %threads)
  br label %run
run:
  %pool = phi ptr [ null, %choose ], [ %found, %share ]
  %most_args.at = getelementptr %Table, ptr %table, i64 0, i32 2
  %most_args = load i64, ptr %most_args.at
  %padded = add i64 %most_args, 16
  %args = alloca ptr, i64 %padded, align 128
  %borrowed = call ptr @borrow_pool(ptr %pool)
  call void @run_steps(ptr %table, ptr %bases, ptr %args, ptr %borrowed)
  call void @return_pool(ptr %borrowed)
  ret void
}

; The status of the first condition that fails, if one does.
define internal i32 @first_failure(ptr %stage, ptr %words) nounwind {
entry:
  %fields = load %Stage, ptr %stage
  %start = extractvalue %Stage %fields, 2
  %conditions = extractvalue %Stage %fields, 3
  %first = getelementptr i64, ptr %words, i64 %start
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %test ]
  %more = icmp ult i64 %number, %conditions
  br i1 %more, label %test, label %passed
test:
  %condition.at = getelementptr %Condition, ptr %first, i64 %number
  %condition = load %Condition, ptr %condition.at
  %word = extractvalue %Condition %condition, 0
  %count = extractvalue %Condition %condition, 1
  %limit = extractvalue %Condition %condition, 2
  %scalar.at = getelementptr i64, ptr %words, i64 %word
  %scalar = load i64, ptr %scalar.at
  %applies = icmp ne i64 %count, 0
  %reaches = icmp uge i64 %scalar, %limit
  %fails = and i1 %applies, %reaches
  %next = add i64 %number, 1
  br i1 %fails, label %failed, label %each
failed:
  %wide = extractvalue %Condition %condition, 3
  %status = trunc i64 %wide to i32
  ret i32 %status
passed:
  ret i32 $OK
}

; Without Python, nothing preempts a stage, so the pool and the executor have nothing to hold off or to restore.
define internal ptr @hold_interrupts() nounwind {
  ret ptr null
}

define internal void @allow_interrupts(ptr %escape) nounwind {
  ret void
}

define internal void @note_float_mode(ptr %escape) nounwind {
  ret void
}

; A plan that calls out is not exported.
define internal i1 @call_out(ptr %callee, ptr %words) nounwind {
  ret i1 false
}
