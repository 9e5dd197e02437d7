/* Rank 2 of the scenario beside_c: receives doubles from rank 0, and sends their negatives to rank 1. */
#include <mpi.h>
#include <stddef.h>

enum { ROUNDS = 5, LENGTH = 24 * 2000, IN_PARTS = 4, OUT_PARTS = 8, TAG = 7 };

static double received[LENGTH], sent[ROUNDS][LENGTH];

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);

    MPI_Request receive, send;
    MPI_Precv_init(received, IN_PARTS, LENGTH / IN_PARTS, MPI_DOUBLE, 0, TAG, MPI_COMM_WORLD, MPI_INFO_NULL, &receive);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Start(&receive);
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
        for (int j = 0; j < LENGTH; j++) sent[round][j] = -received[j];
    }
    MPI_Request_free(&receive);

    /* Open MPI may end a later round of a send early, so nothing here writes the buffer before an answer. */
    static double out[LENGTH];
    MPI_Psend_init(out, OUT_PARTS, LENGTH / OUT_PARTS, MPI_DOUBLE, 1, TAG, MPI_COMM_WORLD, MPI_INFO_NULL, &send);
    for (int round = 0; round < ROUNDS; round++) {
        for (int j = 0; j < LENGTH; j++) out[j] = sent[round][j];
        MPI_Start(&send);
        MPI_Pready_range(0, OUT_PARTS - 1, send);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Recv(NULL, 0, MPI_BYTE, 1, TAG + 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&send);
    return MPI_Finalize();
}
